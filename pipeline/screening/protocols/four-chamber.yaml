title: Four-chamber heart view
structures:
  LA: {least_score: 0.3, called: left atrium}
  RA: {least_score: 0.3, called: right atrium}
  LV: {least_score: 0.3, called: left ventricle}
  RV: {least_score: 0.3, called: right ventricle}
  VS: {least_score: 0.3, called: ventricular septum}
  CR: {least_score: 0.3, called: crux}
  SP: {least_score: 0.3, called: spine}
  DAO: {least_score: 0.3, called: descending aorta}
  R: {least_score: 0.3, called: rib, count: 1}
least_quality: 0.5
least_agreement: 0.6
most_layout_deviation: 4
