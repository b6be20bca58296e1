"""The DICOM attributes that describe an exam. This module does not import pydicom."""

DESCRIPTION_KEYWORDS_BY_PRIORITY = (
    ("StudyDescription",),
    (
        "RequestedProcedureDescription",
        "RequestedProcedureCodeSequence",
        "ScheduledProcedureStepDescription",
        "ScheduledProtocolCodeSequence",
        "PerformedProcedureStepDescription",
        "PerformedProtocolCodeSequence",
        "ProcedureCodeSequence",
    ),
    ("ProtocolName",),
    ("SeriesDescription",),
)
"""The keys of the `descriptions` column. The last two often hold only a scanner's preset."""
