//go:build linux

package nfs

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// None of these has an account, so the server takes their groups from each call.
const (
	user, colleague, stranger     = 4600, 4601, 4602
	ownGroup, teamGroup, farGroup = 4700, 4701, 4702
)

var (
	asUser = &syscall.Credential{Uid: user, Gid: ownGroup, Groups: []uint32{teamGroup}}
	asRoot = &syscall.Credential{}
	// witnesses are those whose rights must not differ.
	witnesses = []*syscall.Credential{
		asUser, {Uid: colleague, Gid: ownGroup}, {Uid: colleague, Gid: teamGroup}, {Uid: stranger, Gid: farGroup},
		{Uid: stranger, Gid: teamGroup, Groups: []uint32{farGroup}}, {Uid: 4603, Gid: 4703}, {Uid: 4603, Gid: 0},
	}
)

// node is a file, directory or link to make.
type node struct {
	kind            fs.FileMode
	mode            uint32
	uid, gid        int
	acl, defaultACL []byte
	data            string // or the link's target
	children        map[string]*node
	modified        time.Time
}

type generator struct {
	*rand.Rand
	noACLs bool
}

// made is later than the time of any node.
var made = time.Unix(1e9, 0)

func oneOf[T any](g generator, values ...T) T { return values[g.IntN(len(values))] }

// node mostly picks what people have, so that copies get far, and sometimes anything.
func (g generator) node(kind fs.FileMode) *node {
	n := &node{kind: kind, uid: oneOf(g, user, user, user, user, user, colleague, 0), gid: oneOf(g, ownGroup, ownGroup, teamGroup, farGroup)}
	n.modified = made.Add(-time.Duration(1 + g.Int64N(1e18)))
	switch kind {
	case fs.ModeSymlink:
		n.data = oneOf(g, "nowhere", "a", "../b", "/")
		return n
	case fs.ModeDir:
		n.mode, n.children = oneOf[uint32](g, 0o755, 0o755, 0o775, 0o777, 0o700, 0o750, 0o555, 0o733, 0o1777, 0o2775), map[string]*node{}
		if g.IntN(6) == 0 {
			n.defaultACL = g.acl()
		}
	default:
		n.mode = oneOf[uint32](g, 0o644, 0o644, 0o600, 0o640, 0o664, 0o666, 0o444, 0o755, 0o4755, 0o2755, 0o604)
		n.data = string(noise[g.IntN(1000):][:oneOf(g, 0, 10, 10, 10, 5000, 70000)])
	}
	if g.IntN(10) == 0 {
		n.mode = g.Uint32N(0o10000)
	}
	if g.IntN(5) == 0 {
		n.acl = g.acl()
	}
	return n
}

// acl returns a POSIX ACL as the kernel stores it, with a named user and group.
func (g generator) acl() []byte {
	if g.noACLs {
		return nil
	}
	const version, owner, namedUser, group, namedGroup, mask, other = 2, 1, 2, 4, 8, 0x10, 0x20
	value := binary.LittleEndian.AppendUint32(nil, version)
	for _, entry := range [][3]uint32{
		{owner, 7, 0}, {namedUser, g.Uint32N(8), stranger}, {group, g.Uint32N(8), 0}, {namedGroup, g.Uint32N(8), teamGroup},
		{mask, g.Uint32N(8), 0}, {other, g.Uint32N(8), 0},
	} {
		value = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(value, entry[0]|entry[1]<<16), entry[2])
	}
	return value
}

func (g generator) kind(depth int) fs.FileMode {
	if depth < 3 && g.IntN(3) == 0 {
		return fs.ModeDir
	}
	return oneOf(g, 0, 0, 0, 0, 0, fs.ModeSymlink)
}

// fill gives a source its children, and a destination that exists some of the same names.
func (g generator) fill(source, dest *node, depth int) {
	for _, name := range []string{"a", "b", "c", "d", "e", "f"}[:2+g.IntN(5)] {
		child := g.node(g.kind(depth))
		source.children[name] = child
		var old *node
		if dest != nil && g.IntN(3) > 0 {
			if old = g.node(oneOf(g, child.kind, child.kind, child.kind, child.kind, g.kind(depth))); old.kind == fs.ModeSymlink {
				old.data = "nowhere" // so that cp changes nothing through it
			}
			dest.children[name] = old
		}
		if old != nil && old.kind != fs.ModeDir {
			old = nil
		}
		if child.kind == fs.ModeDir {
			g.fill(child, old, depth+1)
		}
	}
}

func (n *node) make(t testing.TB, path string) {
	switch n.kind {
	case fs.ModeSymlink:
		must.OK(t, os.Symlink(n.data, path))
	case fs.ModeDir:
		must.OK(t, os.Mkdir(path, 0o700))
	default:
		must.OK(t, os.WriteFile(path, []byte(n.data), 0o600))
	}
	for name, child := range n.children {
		child.make(t, filepath.Join(path, name))
	}
	stamp := unix.NsecToTimespec(n.modified.UnixNano())
	must.OK(t, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{stamp, stamp}, unix.AT_SYMLINK_NOFOLLOW))
	if must.OK(t, os.Lchown(path, n.uid, n.gid)); n.kind == fs.ModeSymlink {
		return
	}
	for name, value := range map[string][]byte{"system.posix_acl_access": n.acl, "system.posix_acl_default": n.defaultACL} {
		if value != nil {
			must.OK(t, unix.Setxattr(path, name, value, 0))
		}
	}
	must.OK(t, unix.Chmod(path, n.mode))
}

// state is all that is compared of a file.
type state struct {
	kind           fs.FileMode
	mode, uid, gid uint32
	data           string
	rights         uint32 // three bits for each witness
	hasACL         bool
	userMayCreate  bool
	hasDefaultACL  bool
	modified       int64 // zero if it is the time of the copy
}

func (s state) String() string {
	return fmt.Sprintf("%v %04o %d:%d ACL %v, rights %07o, time %d, %d bytes %.4q", s.kind, s.mode, s.uid, s.gid, s.hasACL, s.rights, s.modified, len(s.data), s.data)
}

// snapshot describes a tree by the paths below root.
func snapshot(t testing.TB, root string) map[string]state {
	states, files := map[string]state{}, map[string]int{}
	must.OK(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		must.OK(t, err)
		name, stat := must.Value(filepath.Rel(root, path)), must.Value(entry.Info()).Sys().(*syscall.Stat_t)
		s := state{kind: entry.Type(), mode: stat.Mode & 0o7777, uid: stat.Uid, gid: stat.Gid}
		if stat.Mtim.Nano() < made.UnixNano() {
			s.modified = stat.Mtim.Nano()
		}
		if s.kind == fs.ModeSymlink {
			s.data = must.Value(os.Readlink(path))
		} else if files[name] = must.Value(unix.Open(path, unix.O_PATH, 0)); s.kind.IsRegular() {
			s.data = string(must.Value(os.ReadFile(path)))
		}
		_, accessErr := unix.Lgetxattr(path, "system.posix_acl_access", nil)
		_, defaultErr := unix.Lgetxattr(path, "system.posix_acl_default", nil)
		s.hasACL, s.hasDefaultACL = accessErr == nil, defaultErr == nil
		states[name] = s
		return nil
	}))
	for _, witness := range witnesses {
		as(witness, func() {
			for name, fd := range files {
				s := states[name]
				for _, right := range []uint32{unix.R_OK, unix.W_OK, unix.X_OK} {
					if s.rights <<= 1; unix.Faccessat2(fd, "", right, unix.AT_EMPTY_PATH) == nil {
						s.rights |= 1
					}
				}
				if witness == asUser {
					s.userMayCreate = unix.Faccessat2(fd, "", unix.W_OK|unix.X_OK, unix.AT_EMPTY_PATH) == nil
				}
				states[name] = s
			}
		})
	}
	for _, fd := range files {
		must.OK(t, unix.Close(fd))
	}
	return states
}

// as runs f on a thread with another identity, so that the kernel judges its rights.
func as(who *syscall.Credential, f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so the thread ends with the goroutine
		_, _, groups := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(who.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(who.Groups))), 0)
		_, _, gid := unix.RawSyscall(unix.SYS_SETGID, uintptr(who.Gid), 0, 0)
		_, _, uid := unix.RawSyscall(unix.SYS_SETUID, uintptr(who.Uid), 0, 0)
		if groups|gid|uid != 0 {
			panic("cannot change the identity of a thread")
		}
		f()
	}()
	<-done
}
