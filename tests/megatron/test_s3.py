"""--save and --load with a URL, against an S3 server on loopback."""

import functools
import os

from tests.megatron.hooks import use_settings
from tests.rigs.runs import assert_exact_resume


def test_a_job_saves_prunes_and_resumes_on_s3(megatron, unbroken, bucket):
    settings = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "NO_PROXY"))}
    hook = functools.partial(use_settings, settings=settings)
    flags = f"--save '{bucket.url}' --load '{bucket.url}' --save-interval 2 --async-save --layerzero-keep-last 1"
    megatron.run(f"{flags} --exit-interval 3", hook=hook)
    assert_exact_resume(megatron.run(flags, hook=hook), unbroken().run)
    assert {key.partition("/")[0] for key in bucket.objects() if "model_" in key} == {"iter_0000006"}
