import tensorflow as tf

from tests.project.test_docs import run_snippets
from tests.support import ROOT


class ReadmeTest(tf.test.TestCase):
    def test_its_examples_run(self):
        self.assertIn("chip", run_snippets(ROOT / "README.md", self.get_temp_dir()))
