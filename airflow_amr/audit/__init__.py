"""The trusted side's check of one attempt. judge.py has its five steps, and is where to begin reading."""
