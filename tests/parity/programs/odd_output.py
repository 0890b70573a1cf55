import sys

for line in sys.stdin.buffer:
    sys.stdout.buffer.write(line[:3] + b"\rcr\tinside\r\n\n\tno key\ntwo\t\ttabs\t\n\xff\0\n")
sys.stdout.buffer.write(b"no line end")
