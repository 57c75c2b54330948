"""Downloads of the models that an anonymization system needs, without loading them."""

from streamguard.anonymize.piper_vits import VITS_CONFIG_SOURCE, VITS_NAME, VITS_SOURCE
from streamguard.config.system import McAdamsSystem, System
from streamguard.runtime import model_store
from streamguard.runtime.hub_models import HubModel, fetch_model_directory
from streamguard.runtime.optional_dependencies import require_extra


def fetch_system_models(system: System) -> list[str]:
    """Download the models of `system` that are missing, and return the names of all its models.

    Raises:
        UsageError: The `anonymize` extra is needed and not installed.
        EncoderUnavailableError: A download failed.
    """
    if isinstance(system, McAdamsSystem):
        return []
    require_extra("anonymize", "transformers", extra="anonymize")
    hub_models = [model for model in (system.bottleneck.model, system.asr_model) if model]
    for model in hub_models:
        fetch_model_directory(HubModel(model.repository, model.revision))
    for source in (VITS_SOURCE, VITS_CONFIG_SOURCE):
        model_store.fetch_weights(VITS_NAME, source)
    return [*(model.repository for model in hub_models), VITS_NAME]
