# Prints one line for each fact about the container that it runs in: a name, a tab and a value.
say() { printf '%s\t%s\n' "$1" "$(tr '\n\t' '  ' <<<"$2")"; }
shows() { say "$1" "$(eval "$2" 2>/dev/null || echo "fails")"; }
works() { shows "$1" "{ $2; } >/dev/null && echo works"; }

while IFS== read -rd '' name value; do say "env.$name" "$value"; done </proc/$$/environ
shows identity id
shows workdir pwd
shows umask umask
shows hostname hostname
shows hostname.resolves 'getent hosts "$(hostname)" | grep -c .'
shows root.entries 'ls -A /'
shows uid_map 'cat /proc/self/uid_map'
for field in CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp SigIgn; do
  shows "status.$field" "grep ^$field: /proc/self/status | cut -f2"
done
for limit in c d e f i l m n q r s t u v x; do shows "ulimit.$limit" "ulimit -S$limit; ulimit -H$limit"; done
shows oom_score_adj 'cat /proc/self/oom_score_adj'

for path in /dev/* /dev/pts/ptmx /tmp /run /etc/hosts /etc/hostname /etc/resolv.conf; do
  shows "file.$path" "stat -c '%F %a %t:%T' $path; readlink $path; true"
done
shows file.owners 'stat -c %U:%G /dev/null /proc/uptime /sys/kernel'
for path in / /dev /dev/shm /dev/pts /dev/mqueue /proc /proc/sys /sys /sys/fs/cgroup; do
  shows "mount.$path" "awk '\$2 == \"$path\" { print \$3, \$4 }' /proc/mounts | tail -1 |
    grep -oE '^[a-z0-9]+|\b(ro|rw|nosuid|nodev|noexec)\b'"
done
shows shm.size 'df --output=size /dev/shm'
for path in /proc/[a-z]*; do
  [[ $path == /proc/kmsg ]] || shows "proc.${path#/proc/}" "if [[ -d $path ]]; then ls $path; else head -c1 $path; fi | grep -qa '' && echo has || echo empty"
done
for name in net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.core.somaxconn kernel.shmmax; do
  shows "sysctl.$name" "cat /proc/sys/${name//.//}"
done
shows interfaces 'ls /sys/class/net'
shows process_1 'cat /proc/1/comm'
works process_1.environ 'cat /proc/1/environ'

cd "$(mktemp -d)" || exit
works process_1.log 'echo logged >/proc/1/fd/1'
shows sudo 'sudo -n id -u'
shows su 'echo secret | su -c "id -u" root'
works crontab 'echo "* * * * * true" | crontab - && crontab -l'
works ping 'ping -c1 -W1 127.0.0.1'
works ping.without_capability '/usr/local/bin/plain-ping -c1 -W1 127.0.0.1'
shows file_capabilities.kept '/sbin/getcap /usr/local/bin/reader'
works file_capabilities.used '/usr/local/bin/reader /etc/shadow'
works file_capabilities.set 'cp /bin/true t && /sbin/setcap cap_net_raw+ep t'
works tcpdump '(sleep 0.5; ping -c3 -i0.2 127.0.0.1) & timeout 10 tcpdump -c1 -i lo'
shows high_ids.image 'stat -c %u:%g /high'
shows high_ids.tar 'touch f && tar cf f.tar --owner=200123 --group=200123 f && rm f && tar xf f.tar && stat -c %u f'
shows high_ids.switch 'setpriv --reuid=1000770000 --regid=1000770000 --clear-groups id -u'
works mknod 'mknod n c 1 3'
works mkfifo 'mkfifo p'
works chroot '/sbin/chroot / true'
works nice 'test "$(nice -n -1 nice)" = -1'
works mount 'mount -t tmpfs none .'
works unshare 'unshare --user true'
works fallocate 'fallocate -l 1M big'
works pty 'script -qc true /dev/null'
works rename_image_folder 'python3 -c "import os; os.rename(\"/movable/a\", \"/movable/b\"); os.rename(\"/movable/b\", \"/movable/a\")"'
works exec_from_shm 'cp /bin/true /dev/shm/t$UID && /dev/shm/t$UID'
works user_xattr 'touch x && python3 -c "import os; os.setxattr(\"x\", \"user.a\", b\"1\")"'
works low_port 'python3 -c "import socket; socket.create_server((\"\", 80))"'
shows i386 '/probes/i386; echo $?'
shows i386.socket '/probes/i386 a; echo $?'
shows i386.socketcall '/probes/i386 a b; echo $?'
shows i386.unshare '/probes/i386 a b c; echo $?'
/probes/kernel
