import subprocess

subprocess.run(["tr", "a-z", "A-Z"], check=True)
