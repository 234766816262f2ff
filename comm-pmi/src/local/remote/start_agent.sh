# Starts the agent on a host, unless another user could have put it there. $1 is the launcher's own path.
# The agent cannot check itself, so this is for any POSIX shell. It comes on the standard input, which the
# agent goes on to read: nothing may follow the last command.

refuse() {
    printf '%s %s\n' "$at" "$1"
    exit 77
}

# Sets mode, owner and group from the file $1, without following a link.
inspect() {
    set -- $(LC_ALL=C ls -ldn "$1")
    mode=$1 owner=$3 group=$4
}

# Whether the user is alone in the group, as on systems that give each user one and a umask of 002.
is_private_group() {
    name=$(id -un)
    [ "$group" = "$(id -g)" ] || return
    case $(getent group "$group") in
    "$name":*:"$group": | "$name":*:"$group":"$name") ;;
    *) return 1 ;;
    esac
}

check() {
    inspect "$at"
    case $owner in
    "") refuse "cannot be examined" ;;
    0 | "$user" | "$system") ;;
    *) refuse "belongs to user $owner" ;;
    esac
    case $mode in
    # A link's mode means nothing. In a sticky directory, only its owner can replace the next entry.
    l* | d????????[tT]*) ;;
    ????????w*) refuse "is writable by everyone" ;;
    ?????w????+) refuse "is writable through an access control list" ;;
    ?????w*) is_private_group || refuse "is writable by group $group" ;;
    esac
}

# Prints the agent's path. Going down from /, no step can change once those before it have passed.
locate() {
    set -f
    rest=$1
    [ -x "$rest" ] || rest=$(command -v unicomm) || exit 127
    case $rest in /*) ;; *) rest=$PWD/$rest ;; esac
    # In a user namespace, root's files show another number.
    inspect /
    user=$(id -u) system=$owner directory=
    rest=$rest/
    while [ -n "$rest" ]; do
        at=${directory%/}/${rest%%/*} rest=${rest#*/}
        check
        if [ -L "$at" ]; then
            rest=$(readlink "$at")/$rest
            case $rest in /*) directory= ;; esac
        else
            directory=$at
        fi
    done
    printf '%s\n' "$at"
}

unicomm_path=$(locate "$1") || {
    set -- $?
    printf '%s\n' "$unicomm_path"
    exit "$1"
}
exec "$unicomm_path" agent
