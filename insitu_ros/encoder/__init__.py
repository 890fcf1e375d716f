"""Stage one: turns frames into features and optical flow. It does not depend on the taught objects."""
