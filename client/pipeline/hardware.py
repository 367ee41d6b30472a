"""The device as a pipeline sees it. The CPU's needs no torch."""


class Processor:
    device = "cpu"

    def problem(self, capability: tuple[int, int] | None) -> str | None:
        return None

    def name(self) -> str:
        return ""

    def begin(self, memory_bytes: int) -> None:
        pass

    def end(self) -> None:
        pass

    def device_bytes(self) -> int | None:
        return None


class Card(Processor):
    device = "cuda"

    def __init__(self) -> None:
        from workunits.engines import card

        self._card = card

    def problem(self, capability: tuple[int, int] | None) -> str | None:
        return self._card.problem(capability)

    def name(self) -> str:
        return self._card.name()

    def begin(self, memory_bytes: int) -> None:
        self._card.limit_memory(memory_bytes)

    def end(self) -> None:
        self._card.release()

    def device_bytes(self) -> int | None:
        return self._card.peak_bytes()
