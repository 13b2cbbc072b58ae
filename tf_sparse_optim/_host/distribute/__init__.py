"""Variables under `tf.distribute`."""
