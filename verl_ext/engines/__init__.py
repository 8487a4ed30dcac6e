"""The generation engines. Each is imported only when it is chosen."""

from verl_ext.config.settings import EngineSettings
from verl_ext.engines.base import Engine


async def start_engine(settings: EngineSettings, threads: int) -> Engine:
    """Start the engine that the settings name."""
    if settings.name == "vllm":
        from verl_ext.engines.vllm.engine import VllmEngine

        return await VllmEngine.start(settings, threads)
    from verl_ext.engines.torch.engine import TorchEngine

    return await TorchEngine.start(settings, threads)
