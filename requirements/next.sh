#!/bin/sh
# Builds .venv/next, which on PYTHONPATH makes the CPU build act as vLLM 0.36. For tests only:
# it is the makers' Python of that release, on the compiled operators of the older one.
set -eu
next=.venv/next
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

rm -rf $next
.venv/bin/uv pip install --python .venv/bin/python --target $next --no-deps --require-hashes \
    -r requirements/next.txt
find $next/vllm -name '*.so' -delete
ln -s "$site"/vllm/*.so $next/vllm
sed -i 's/^Version: .*/&+cpu/' $next/vllm-*.dist-info/METADATA
