# shellcheck shell=bash
# Completion for bulkhead(1). The program lists the candidates; with none, file names are offered.

_bulkhead() {
    local candidate
    COMPREPLY=()
    while IFS= read -r candidate; do
        [[ $candidate == "$2"* ]] && COMPREPLY+=("$candidate")
    done < <("$1" complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
    return 0
}

complete -o default -F _bulkhead bulkhead
