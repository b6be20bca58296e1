"""Simulate a curved-array scanner: beam sampling, speckle, shadowing, log compression and scan conversion."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pipeline.core.geometry import FloatArray, GrayImage, SizeHW
from pipeline.data.synthetic.canvas import CrossSection

# Beam-space arrays have shape (_SAMPLES_PER_BEAM, _BEAM_COUNT).
_SAMPLES_PER_BEAM = 448
_BEAM_COUNT = 320

# The fan's geometry, in frame heights. Its apex, the probe's center of curvature, lies above the frame.
_APEX_OFFSET = 0.3
_MIN_RADIUS = 0.37
_MAX_RADIUS = 1.28

_TEXTURE_SIGMA = 5
_TEXTURE_LOG_AMPLITUDE_STD = 0.22
_SHADOW_SIGMA_BEAMS = 2.5
_MAX_GAIN_JITTER_DB = 2
# The display level of 0 dB, from 0 to 1, before gamma.
_REFERENCE_LEVEL = 0.55


@dataclass(frozen=True, kw_only=True)
class SimulatedScanner:
    """The imaging parameters of one scanner.

    Attributes:
        size_hw: The frame size in pixels.
        zoom: The scale of the anatomy.
        fan_degrees: The opening angle of the sector.
        axial_blur: The sigma of the point spread function along a beam, in samples.
        lateral_blur: The sigma of the point spread function across beams, in beams.
        look_count: The number of independent speckle patterns that are compounded. More gives a smoother image.
        clutter: The amplitude of stray echoes relative to soft tissue. Clutter brightens the chambers.
        bone_attenuation: The loss of log amplitude per sample of bone.
        fade_db: The attenuation at maximum depth that time-gain compensation leaves.
        dynamic_range_db: The range that is mapped from black to white.
        gain_db: The overall gain.
        gamma: The exponent of the display curve.
    """

    size_hw: SizeHW = (420, 560)
    zoom: float = 1.0
    fan_degrees: float = 68
    axial_blur: float = 1.2
    lateral_blur: float = 2.5
    look_count: int = 3
    clutter: float = 0.03
    bone_attenuation: float = 0.06
    fade_db: float = 3
    dynamic_range_db: float = 48
    gain_db: float = 0
    gamma: float = 1.5

    def render_image(self, section: CrossSection, rng: np.random.Generator) -> GrayImage:
        """Simulate a B-mode frame of `section`, whose maps have the shape `size_hw`."""
        echogenicity = self._sample_along_beams(section.echogenicity)
        bone_mask = self._sample_along_beams(section.bone_mask)

        texture = ndimage.gaussian_filter(rng.standard_normal(echogenicity.shape), _TEXTURE_SIGMA)
        texture_gain = np.exp(_TEXTURE_LOG_AMPLITUDE_STD * texture / texture.std())
        bone_thickness = ndimage.gaussian_filter1d(bone_mask.cumsum(axis=0), _SHADOW_SIGMA_BEAMS, axis=1)
        transmission = np.exp(-self.bone_attenuation * bone_thickness)
        amplitude = echogenicity * texture_gain * transmission + self.clutter
        power = np.mean([self._simulate_speckle(amplitude, rng) for _ in range(self.look_count)], axis=0)

        gain_jitter_db = rng.uniform(-_MAX_GAIN_JITTER_DB, _MAX_GAIN_JITTER_DB)
        relative_depth = np.linspace(0, 1, _SAMPLES_PER_BEAM)[:, None]
        power_db = 10 * np.log10(power) + self.gain_db + gain_jitter_db - self.fade_db * relative_depth
        display_levels = (_REFERENCE_LEVEL + power_db / self.dynamic_range_db).clip(0, 1) ** self.gamma
        return self._convert_to_cartesian(display_levels)

    def _simulate_speckle(self, amplitude: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return the power of random-phase scatterers that interfere within the point spread function."""
        scatterers_iq = amplitude * rng.standard_normal((2, *amplitude.shape))
        field_iq = ndimage.gaussian_filter(scatterers_iq, (0, self.axial_blur, self.lateral_blur))
        return (field_iq**2).sum(axis=0) * 2 * np.pi * self.axial_blur * self.lateral_blur

    def _sample_along_beams(self, tissue_map: FloatArray) -> FloatArray:
        """Resample a (height, width) map to beam space."""
        height, width = self.size_hw
        radii_px = np.linspace(_MIN_RADIUS, _MAX_RADIUS, _SAMPLES_PER_BEAM)[:, None] * height
        angles = np.radians(self.fan_degrees) * np.linspace(-0.5, 0.5, _BEAM_COUNT)
        y = radii_px * np.cos(angles) - _APEX_OFFSET * height
        x = radii_px * np.sin(angles) + width / 2
        return ndimage.map_coordinates(tissue_map, np.array([y, x]) - 0.5, order=1, mode="nearest")

    def _convert_to_cartesian(self, display_levels: FloatArray) -> GrayImage:
        """Scan-convert beam-space levels, from 0 to 1, to a frame that is black outside the fan."""
        height, width = self.size_hw
        rows, columns = np.mgrid[:height, :width]
        y_from_apex = rows + (_APEX_OFFSET * height + 0.5)
        x_from_apex = columns + (0.5 - width / 2)
        radii = np.hypot(y_from_apex, x_from_apex) / height
        angles = np.arctan2(x_from_apex, y_from_apex)
        sample_indices = (radii - _MIN_RADIUS) / (_MAX_RADIUS - _MIN_RADIUS) * (_SAMPLES_PER_BEAM - 1)
        beam_indices = (angles / np.radians(self.fan_degrees) + 0.5) * (_BEAM_COUNT - 1)
        frame_levels = ndimage.map_coordinates(display_levels, [sample_indices, beam_indices], order=1)
        return (255 * frame_levels).round().astype(np.uint8)
