import pytest
from safetensors import safe_open

from streamguard.encoders.conv_bank.checkpoints import read_converter_checkpoint, serialize_converter_checkpoint
from streamguard.encoders.conv_bank.config import CONVERTER_PATHS


@pytest.mark.parametrize("name", CONVERTER_PATHS)
def test_checkpoint_round_trip_preserves_stored_keys_and_metadata(name, tmp_path):
    output_path = tmp_path / "converter.safetensors"
    output_path.write_bytes(serialize_converter_checkpoint(*read_converter_checkpoint(CONVERTER_PATHS[name])))
    with safe_open(CONVERTER_PATHS[name], "pt") as expected, safe_open(output_path, "pt") as actual:
        assert actual.metadata() == expected.metadata()
        assert actual.keys() == expected.keys()
