"""The public benchmarks, and downloading them as a folder `domain/class/image`."""
