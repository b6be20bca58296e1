title: First-trimester mid-sagittal view
# A structure is detected if its box scores least_score or more, from 0 to 1.
structures:
  thalami: {least_score: 0.2}
  midbrain: {least_score: 0.2}
  palate: {least_score: 0.2}
  IT: {least_score: 0.2, called: intracranial translucency}
  CM: {least_score: 0.2, called: cisterna magna}
  NT: {least_score: 0.2, called: nuchal translucency}
  nasal tip: {least_score: 0.2}
  nasal skin: {least_score: 0.1}
  nasal bone: {least_score: 0.2}
# Below this fitted quality score, a frame is non-standard even if every structure is detected.
least_quality: 0.3
# A frame goes to review if its views agree on less than this fraction of the detected structures,
least_agreement: 0.6
# or if a structure deviates from the layout prior by more than this many standard deviations.
most_layout_deviation: 4
