from streamguard.encoders.config import Calibration, EncoderConfig, FrontEndConfig
from streamguard.runtime.model_store import ModelSource

CALIBRATION = Calibration(nontarget_mean=0.1, threshold=0.5, source="trials")


def test_calibration_is_serialized_with_released_keys():
    assert CALIBRATION.model_dump_json() == '{"stranger":0.1,"threshold":0.5,"basis":"trials"}'


def test_cache_keys_match_released_format():
    config = EncoderConfig(
        source=ModelSource(file="a.onnx", megabytes=1), front_end=FrontEndConfig(kind="fbank"), calibration=CALIBRATION
    )
    assert config.format_cache_key() == (
        "description='' licence='' used_by='' "
        "source=Source(file='a.onnx', sha256=None, megabytes=1.0, repository=None, revision=None, wheel=None) "
        "architecture='onnx' front_end=FrontEnd(kind='fbank', scale=1, bins=80, window='povey', subtract_mean=True, "
        "bins_first=False, standardise=False, channel_axis=False) output=None trims_silence=False window_s=2.5 "
        "calibration=Calibration(stranger=0.1, threshold=0.5, basis='trials')"
    )
    assert CALIBRATION.format_cache_key() == "threshold 0.500, strangers 0.100, from trials"
