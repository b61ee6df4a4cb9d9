"""The parts of the GPU check, and the tests of its runner."""
