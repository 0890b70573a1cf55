tr ' ' '\n' | sed 's/$/\t1/'
