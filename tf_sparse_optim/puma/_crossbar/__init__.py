"""The bit-sliced crossbar's product."""
