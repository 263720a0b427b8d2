from tilery.drivers.devices import DeviceInfo


def devices(kind: str) -> list[DeviceInfo]:
    return []
