"""`tilery.carver.arch.driver`."""

from tilery.targets import Target

__all__ = ["get_num_sms"]


def get_num_sms(device_id: int = 0) -> int:
    """How many blocks a persistent kernel should launch, on the current target."""
    return Target().num_processors
