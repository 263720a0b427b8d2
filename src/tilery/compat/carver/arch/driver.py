"""`tilery.carver.arch.driver`."""

from tilery import settings

__all__ = ["get_num_sms"]


def get_num_sms(device_id: int = 0) -> int:
    """How many blocks a persistent kernel should launch: on the CPU, the size of the thread pool."""
    return settings.num_threads()
