# The bundled exam protocol. Copy it, edit it and pass it as --exam-protocol; docs/exams.md describes the keys.
# The required planes are the part of a guideline's list that sonofleet can recognize, not the whole list.
# Keywords match whole words, ignoring case, accents and separators. One inside a longer match does not count.
planes:
  mid-sagittal: first-trimester
  trans-ventricular: fetal-head
  four-chamber: fetal-heart

exam_types:
  first-trimester:
    required_planes: [mid-sagittal]
    keywords: [
      NT, nuchal, 1st trim, 1st trimester, 1 trim, 1 trimester, first trim, combined screening, combined test,
      11-13 weeks, 11-13 week, 11-13 wks, 11-13 wk, 11-13+6, 11-14 weeks, 11-14 week, 11-14 wks, 11-14 wk, 12 week scan,
      first trimester anatomy, first trimester anomaly, 1st trimester anatomy, 1st trimester anomaly,
      # CPT
      76813, 76814,
      # German, Dutch
      Ersttrimester, Ersttrimesterscreening, Ersttrimesterultraschall, Nackentransparenz, Nackenfalte,
      Nackenfaltenmessung, 1. Trimenon, nekplooi, nekplooimeting, eerste trimester,
      # French
      premier trimestre, 1er trimestre, nucale,
      # Spanish, Portuguese, Italian
      primer trimestre, primeiro trimestre, primo trimestre, 1º trimestre, 1 trimestre, I trimestre, nucal, TN,
      morfológico 1º trimestre, morfológico primeiro trimestre, morfológico de primeiro trimestre,
      morfológica 1º trimestre, morfológica de primeiro trimestre, morfológica primer trimestre,
      # Nordic, Polish
      nakkefold, nakkefoldscanning, nakkefoldsscanning, nackuppklarning, KUB-ultraljud, I trymestru, przezierność karkowa,
    ]
  growth:
    required_planes: [trans-thalamic, abdomen, femur]
    keywords: [
      biometry, EFW, fetal weight, foetal weight, third trimester, third trim, 3rd trimester, 3rd trim, 3 trimester,
      3 trim,
      # CPT
      76816,
      # German, Dutch
      Wachstum, Wachstumskontrolle, Wachstumsultraschall, Biometrie, Fetometrie, 3. Trimenon, groei, groeiecho,
      # French
      croissance, troisième trimestre, 3e trimestre, 3ème trimestre,
      # Spanish, Portuguese, Italian
      crecimiento, crescimento, accrescimento, crescita, biometría, tercer trimestre, terceiro trimestre,
      terzo trimestre, 3er trimestre, 3º trimestre, 3 trimestre, III trimestre,
      # Nordic, Polish
      tillväxt, tillväxtultraljud, tilvækst, tilvækstscanning, tilvekst, III trymestru,
    ]
  anomaly:
    required_planes: [trans-ventricular, trans-cerebellar, four-chamber, abdomen, femur]
    keywords: [
      anomalies, anatomy, anatomic, anatomical, morphology, fetal survey, level 2, level II, TIFFA,
      20 week, 20 weeks, 20 wk, 20 wks, 20/40, 18-22 weeks, 18-22 week, 18-22 wks, 18-20+6,
      anatomy and biometry, anatomy with biometry, anatomy/biometry,
      mid trimester, second trimester, second trim, 2nd trimester, 2nd trim, 2 trimester, 2 trim,
      # CPT
      76805, 76810, 76811, 76812,
      # German, Dutch
      Feindiagnostik, Feinultraschall, Organscreening, Organultraschall, Fehlbildungsultraschall, 2. Trimenon,
      Zweittrimesterscreening, anatomie, SEO, 20 weken, 20-wekenecho,
      # French
      morphologie, morphologique, morpho, deuxième trimestre, 2e trimestre, 2ème trimestre, second trimestre,
      # Spanish, Portuguese, Italian
      morfológica, morfológico, morfología, anatomía, anatómica, estructural, 20 semanas, segundo trimestre,
      secondo trimestre, 2º trimestre, 2 trimestre, II trimestre,
      # Nordic, Polish
      misdannelsesscanning, gennemscanning, rutinultraljud, połówkowe, II trymestru,
    ]

# A description with one of these is not audited.
excluded_keywords: [
  # Studies of other organs
  renal, renale, renales, kidney, kidneys, Niere, Nieren, rein, reins, riñón, rene, reni, urinary, bladder,
  thyroid, Schilddrüse, thyroïde, schildklier, tiroides, tiroide, tireoide, breast, Mamma, mama, mammaire, mammaria,
  liver, hepatic, Leber, foie, hígado, fegato, gallbladder, biliary, pancreas, spleen, prostate, scrotum, scrotal,
  testis, testes, testicular, ovary, ovaries, ovarian, follicle, follicular, fibroid, gyn, gynae, gynecology,
  gynaecology, gynecologic, gynaecological, uterine anomaly, uterine anomalies, uterine anatomy, pelvic anatomy,
  non-OB, non-obstetric, carotid, coronary, venous anatomy, vein anatomy, vascular anatomy,
  hip, hips, knee, shoulder, MSK, musculoskeletal,
  soft tissue, tumor, tumour, lump, nodule, eye, ocular, ophthalmic, neonatal, infant, pediatric, paediatric,
  # Obstetric studies that do not attempt every plane
  first trimester viability, 1st trimester viability, early anatomy, early anomaly, frühe Feindiagnostik, 13 weken,
  limited anatomy, anatomy limited, repeat anatomy, repeat anomaly, follow-up anatomy, follow-up anomaly,
  anatomy follow-up, anomaly follow-up, anatomy completion, completion of anatomy, anomaly rescan,
  cervical length only, fetal echocardiogram, fetal echocardiography, 76815, no NT, without NT, w/o NT,
  # Names that cover two trimesters
  1st/2nd trimester, 2nd/3rd trimester, 2nd/3rd trim, 2nd or 3rd trimester, 2nd and 3rd trimester, 2/3 trimester,
  2/3 trim, second/third trimester, second or third trimester, second and third trimester, 2/3 trimestre, 2./3. Trimenon,
]
