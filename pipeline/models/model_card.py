"""Render a manifest as a Markdown model card."""

from pipeline.models.classifier.manifest import ClassifierManifest, ClassifierTrainingRecord
from pipeline.models.manifest import Manifest

_MARKUP_CHARACTERS = "\\`*_[]<>|#&"
_DISCLAIMER = "It makes no diagnosis or measurement, and is not a medical device."
_NO_CREDIT = "No credit was given for the training data."
_NO_ACCURACY = "Not measured: no labelled validation images were given."


def render_model_card(model_id: str, manifest: Manifest | ClassifierManifest) -> str:
    """Return the content of a model directory's `README.md`."""
    blocks = (
        _render_detector_blocks(manifest) if isinstance(manifest, Manifest) else _render_classifier_blocks(manifest)
    )
    return "\n\n".join([f"# Model {model_id}", *blocks]) + "\n"


def _render_detector_blocks(manifest: Manifest) -> list[str]:
    return [
        _render_summary(manifest),
        _render_structure_table(manifest),
        "## Training",
        *_render_training_paragraphs(manifest),
        "## Accuracy",
        _render_accuracy_table(manifest),
    ]


def _render_summary(manifest: Manifest) -> str:
    architecture = manifest.architecture
    is_one_stage = architecture.framework == "one-stage"
    family = "one-stage detector" if is_one_stage else f"{architecture.framework} Faster R-CNN"
    plane_text = f" of the {manifest.plane} plane" if manifest.plane else ""
    return (
        f"A {family} with a {_escape_markup(architecture.backbone)} backbone, for"
        f" grayscale ultrasound frames resized to a short side of {manifest.preprocessing.short_side_px} px. It detects"
        f" anatomical structures{plane_text} for image quality checks. {_DISCLAIMER}"
    )


def _render_structure_table(manifest: Manifest) -> str:
    lines = ["| Structure | Frequency in training images | Maximum per image |", "|---|---|---|"]
    for structure in manifest.structures:
        frequency = "unknown" if structure.presence is None else f"{structure.presence:.0%}"
        lines.append(f"| {_escape_markup(structure.name)} | {frequency} | {structure.max_per_image} |")
    return "\n".join(lines)


def _render_training_paragraphs(manifest: Manifest) -> list[str]:
    paragraphs = [_escape_markup(manifest.credit) or _NO_CREDIT]
    if manifest.parent_id:
        paragraphs.append(f"Adapted from model {_escape_markup(manifest.parent_id)}.")
    if manifest.quality:
        paragraphs.append(f"The quality score is fitted on {manifest.quality.image_count} images with plane labels.")
    paragraphs.append("`manifest.json` records the training settings.")
    return paragraphs + _render_command(manifest)


def _render_command(manifest: Manifest | ClassifierManifest) -> list[str]:
    command = manifest.training.command if manifest.training else None
    # An adapted model keeps its parent's training record, whose command does not produce it.
    if not command or manifest.adaptation:
        return []
    # An indented code block needs no escaping.
    return ["To reproduce it:", "\n".join(f"    {line}" for line in command.splitlines())]


def _render_accuracy_table(manifest: Manifest) -> str:
    if not manifest.accuracy:
        return _NO_ACCURACY
    lines = ["| Dataset | Images | Views | AP50 | AP |", "|---|---|---|---|---|"]
    for accuracy in manifest.accuracy:
        lines.append(
            f"| {_escape_markup(accuracy.dataset_name)} | {accuracy.image_count} | {accuracy.view_set}"
            f" | {accuracy.ap50:.1f} | {accuracy.ap:.1f} |"
        )
    return "\n".join(lines)


def _render_classifier_blocks(manifest: ClassifierManifest) -> list[str]:
    height, width = manifest.architecture.input_hw
    blocks = [
        f"A plane classifier with a {_escape_markup(manifest.architecture.backbone)} backbone, for grayscale ultrasound"
        f" panes resized to fit {width} by {height} px. It recognizes the anatomical plane that an image shows, and"
        f" does not grade it. {_DISCLAIMER}",
        "## Training",
        _escape_markup(manifest.credit) or _NO_CREDIT,
    ]
    if manifest.parent_id:
        blocks.append(f"Started from model {_escape_markup(manifest.parent_id)}.")
    if manifest.training:
        blocks += _render_classifier_training(manifest.training)
        blocks += _render_command(manifest)
    return [*blocks, "## Accuracy", *_render_classifier_accuracy(manifest)]


def _render_classifier_training(record: ClassifierTrainingRecord) -> list[str]:
    lines = ["| Plane | Labelled training images |", "|---|---|"]
    lines += [f"| {_escape_markup(name)} | {count} |" for name, count in record.image_counts.items()]
    schedule = record.schedule
    settings = f"Recipe {_escape_markup(record.recipe)}: {schedule.step_count} steps of {schedule.batch_size} images"
    if record.teacher_backbone:
        settings += f", distilled from a {_escape_markup(record.teacher_backbone)} that was trained on the same images"
    return ["\n".join(lines), f"{settings}. `manifest.json` records the training settings."]


def _render_classifier_accuracy(manifest: ClassifierManifest) -> list[str]:
    if not manifest.accuracy:
        return [f"{_NO_ACCURACY} The scores are not calibrated."]
    lines = ["| Dataset | Images | Accuracy | Macro F1 |", "|---|---|---|---|"]
    for accuracy in manifest.accuracy:
        lines.append(
            f"| {_escape_markup(accuracy.dataset_name)} | {accuracy.image_count} | {accuracy.accuracy:.3f}"
            f" | {accuracy.macro_f1:.3f} |"
        )
    calibration = f"The scores are calibrated on the validation images, with temperature {manifest.temperature:.2f}."
    return ["\n".join(lines), calibration]


def _escape_markup(text: str) -> str:
    """Escape Markdown and HTML syntax in text that comes from annotation files or the command line."""
    single_line = " ".join(text.split())
    return "".join(f"\\{character}" if character in _MARKUP_CHARACTERS else character for character in single_line)
