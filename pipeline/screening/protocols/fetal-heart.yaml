title: Four-chamber heart view
# The model also detects the descending aorta (DAO), the ventricular septum (VS) and the crux (CR). They are not
# required: one labelled standard view in eight shows no aorta, and the other two have derived labels.
structures:
  heart: {least_score: 0.5}
  thorax: {least_score: 0.3}
  LA: {least_score: 0.3, called: left atrium}
  RA: {least_score: 0.3, called: right atrium}
  LV: {least_score: 0.3, called: left ventricle}
  RV: {least_score: 0.3, called: right ventricle}
least_quality: 0.5
least_agreement: 0.6
most_layout_deviation: 4
