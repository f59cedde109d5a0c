# File calls that Boat's own cannot do: links, times, any name, and paths outside its two folders.
# A failure leaves its cause as the last words on stderr.
LC_ALL=C
export LC_ALL
umask 022
FORMAT='%y %m %U %G %s %T@ %i\0%P\0%l\0'

refuse() { echo ": $1" >&2; exit 1; }

# walk -H|-P PATH DEPTH LIMIT [PATTERN]
walk() {
  set -o pipefail
  {
    find "$1" "$2" -maxdepth 0 -printf "$FORMAT" || exit
    [ "$3" != 0 ] && [ -d "$2" ] || exit 0
    [ -r "$2" ] || refuse 'Permission denied'
    find "$1" "$2" -mindepth 1 -maxdepth "$3" -name "${5-*}" -printf "$FORMAT" | head -z -n $(($4 * 3))
    [ "${PIPESTATUS[0]}" != 1 ] || [ $# = 5 ]
  } | gzip -1 | base64 -w0
}

# piece PATH OFFSET LENGTH: adds it to $SCRATCH, and prints the size of that
piece() {
  dd if="$1" iflag=skip_bytes,count_bytes,nonblock skip="$2" count="$3" bs=256K status=none >>"$SCRATCH" &&
    stat -c %s "$SCRATCH" || { rm -f "$SCRATCH"; exit 1; }
}

# step ACTION PATH OTHER MODE TIME SHA256 OFFSET LENGTH: prints whether it changed anything
step() {
  changed=1
  "do_$1" "${@:2}" || { echo "$failing"; exit 1; }
  echo "$changed"
}
failing=0

do_folder() {
  if [ -d "$1" ]; then changed=0; else mkdir -p -m "$3" -- "$1"; fi
}

do_stamp() { chmod "$3" -- "$1" && { [ -z "$4" ] || touch -m -d "@$4" -- "$1"; }; }

do_append() {
  (umask 077; dd if="$SCRATCH" iflag=skip_bytes,count_bytes skip="$6" count="$7" bs=256K status=none >>"$2")
}

is_replaceable() {
  [ -L "$1" ] || [ ! -e "$1" ] || { [ -f "$1" ] && { [ -O "$1" ] || [ -w "$1" ]; }; } && return
  if [ -d "$1" ]; then echo ': Is a directory'; elif [ -f "$1" ]; then echo ': Permission denied'
  else echo ': No such device or address'; fi >&2
  false
}

do_publish() {
  is_replaceable "$1" || return
  [ "$(sha256sum <"$2")" = "$5  -" ] || { echo ': Bad message' >&2; return 1; }
  local mode=$3
  [ -n "$mode" ] || if [ -f "$1" ] && [ ! -L "$1" ]; then mode=$(stat -c %a -- "$1"); else mode=644; fi
  do_stamp "$2" '' "$mode" "$4" && mv -fT -- "$2" "$1"
}

do_link() { is_replaceable "$1" && ln -sfT -- "$2" "$1"; }

do_move() {
  [ "$1" != "$2" ] || return 0
  if [ -d "$1" ] && [ ! -L "$1" ]; then
    [ ! -e "$2" ] || [ -d "$2" ] || { echo ': Not a directory' >&2; return 1; }
  elif [ -d "$2" ] && [ ! -L "$2" ]; then
    echo ': Is a directory' >&2
    return 1
  fi
  mv -fT -- "$1" "$2"
}

do_remove() { rm -fd -- "$1"; }

do_erase() {
  local removed
  removed=$(set -o pipefail; rm -rfv -- "$1" | wc -l) || { failing=$((removed > 0)); false; }
}
