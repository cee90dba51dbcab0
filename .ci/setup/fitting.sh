# Installs SciPy, which only the test of benchmarks/fit_record.py requires.
pip install -q scipy
