"""Export the Chinese-English CAM++ to ONNX and print its path."""

from tests.support.reference_models import export_reference_campplus

if __name__ == "__main__":
    print(export_reference_campplus())
