"""The suite that every supported TensorFlow runs: each public class, used in each way."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.everywhere)
