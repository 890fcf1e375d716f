"""Event rates for the diagnostics."""

import time


class RateMonitor:
    """Counts events. One thread may record events while another reads."""

    def __init__(self) -> None:
        self.event_count = 0
        self._last_event_time = time.monotonic()
        self._window_start_time = self._last_event_time
        self._window_start_count = 0

    @property
    def seconds_since_last_event(self) -> float:
        """Measured from construction until the first event."""
        return time.monotonic() - self._last_event_time

    def record_event(self) -> None:
        self.event_count += 1
        self._last_event_time = time.monotonic()

    def measure_rate(self) -> float:
        """Return the rate in Hz since the previous call."""
        now = time.monotonic()
        count = self.event_count
        rate = (count - self._window_start_count) / (now - self._window_start_time)
        self._window_start_time = now
        self._window_start_count = count
        return round(rate, 1)
