"""Decodes the sample clip as a camera on this machine would. Runs in a child."""

from service.models.defaults.embedded import SHAPES_CLIP
from service.tools.doctor.selftest.evidence import CheckOutcome

MOST_DIFFERENCE = 2.0  # levels of 255. The standard fixes a decoder's pixels, but not a scaler's rounding


def try_decoder(hardware: bool) -> tuple[CheckOutcome, str]:
    from service.cameras.decoder_check import check_decoder  # here, so that the doctor itself survives a broken PyAV

    check = check_decoder(SHAPES_CLIP, hardware)
    gave = f"{check.decoder} gave {check.frames} of {check.expected_frames} frames"
    remedy = 'Set decoder = "ffmpeg" in each camera.' if hardware else "Try again while the machine is less busy."
    if check.frames != check.expected_frames or check.difference is None:
        return "failed", f"{gave}, or gave them in another size. {remedy}"
    if check.difference > MOST_DIFFERENCE:
        return "failed", f"{gave}, which differ from FFmpeg's by {check.difference:.1f} of 255 levels. {remedy}"
    alike = f", within {check.difference:.2f} levels of FFmpeg's" if hardware else ""
    return "passed", f"{gave}{alike}, each after about {check.delay_ms:.0f} ms."
