"""The shared vocabulary: statuses, input conversion, pytrees and constraints."""
