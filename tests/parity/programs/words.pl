#!/usr/bin/env perl
my %counts;
while (<STDIN>) { $counts{$_}++ for split }
print "$_\t$counts{$_}\n" for keys %counts;
