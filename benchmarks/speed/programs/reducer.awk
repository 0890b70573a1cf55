BEGIN { FS = "\t" }
NR > 1 && $1 "" != word { print word "\t" total; total = 0 }
{ word = $1 ""; total += $2 }
END { if (NR) print word "\t" total }
