"""Classes for other training libraries: `accelerate`, `lightning` and `fabric`. Each module imports its library."""
