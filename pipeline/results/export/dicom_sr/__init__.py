"""Export to DICOM Structured Reports (TID 1500): one for each exam, which a PACS stores with its study."""
