title: Trans-ventricular head view
structures:
  brain: {least_score: 0.5}
  CSP: {least_score: 0.3, called: cavum septi pellucidi}
  LV: {least_score: 0.3, called: lateral ventricle}
least_quality: 0.5
least_agreement: 0.6
most_layout_deviation: 4
