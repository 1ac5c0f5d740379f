#!/bin/sh
# The toolchain image's `build` command: `scripts/dev build`, for the folder that it is run in.
LONGATTN_WORKSPACE=$PWD exec invoke --search-root=/opt/longattn build "$@"
