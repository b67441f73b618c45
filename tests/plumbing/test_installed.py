"""The library tells its code from JAX's and the user's, even if their paths begin alike."""

import os
import subprocess
import sys
from pathlib import Path

import jax

import jaxsamp

MODELS = """
import jax
import jax.numpy as jnp

def switch(x):
    return jnp.where(x > 0, 1.0, 2.0)

def with_slope(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity
"""
PROGRAM = """
import jax
import jaxsamp_models as models
from jaxsamp._jax.jumps import thresholds
from jaxsamp._jax.programs import Program
from jaxsamp._jax.rules import describe_rules
from jaxsamp.distributions import Poisson

def jumps(fn):
    return bool(jax.eval_shape(lambda x: thresholds(lambda x: fn(x) and (), x), 1.0))

print(jumps(lambda rate: [Poisson(rate).log_prob(2)]), jumps(lambda x: [models.switch(x)]))
print(len({describe_rules(Program(models.with_slope(x), 1.0)) for x in (1.0, 2.0)}))
"""


def test_jumps_and_rules_are_read_rightly_in_one_folder_with_jax(tmp_path):
    for package in (jax, jaxsamp):
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    (tmp_path / "jaxsamp_models.py").write_text(MODELS)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM]
    found = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert found.split() == ["False", "True", "2"]
