import sys

from tests.gpu.runner import main

sys.exit(main(sys.argv[1:]))
