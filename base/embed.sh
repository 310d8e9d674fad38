#!/bin/sh
# Prints the C source of a table (embedded.h) with the files that are named.
#   embed.sh TABLE FILE...
set -eu

echo '#include "base/embedded.h"'
echo "const struct embedded_file $1[] = {"
shift
for file; do
    echo "{ \"${file##*/}\", (const unsigned char *)"
    od -An -v -tx1 "$file" | sed 's/ /\\x/g; s/.*/"&"/'
    echo ", $(wc -c <"$file") },"
done
echo '{ 0 } };'
