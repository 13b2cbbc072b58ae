"""Fails if a test ran in no environment: python -m tests.nowhere JUNIT_REPORT..."""

import sys
from xml.etree import ElementTree


def never_run(reports):
    """The tests of which every report skips every case."""
    seen, ran = set(), set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            # A module that is skipped whole is reported as one case, which has no class name.
            owner, name = case.get("classname"), case.get("name").split("[")[0]
            if name == "test_session":  # A helper of `tf.test.TestCase`, which skips itself.
                continue
            test = f"{owner}.{name}" if owner else name
            seen.add(test)
            if case.find("skipped") is None:
                ran.update([test, owner])
    return sorted(seen - ran)


if __name__ == "__main__":
    if idle := never_run(sys.argv[1:]):
        sys.exit("These tests ran nowhere:\n" + "\n".join(idle))
