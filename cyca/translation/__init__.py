"""Running and judging generators."""
