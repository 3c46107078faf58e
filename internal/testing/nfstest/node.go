package nfstest

import (
	"slices"
	"strings"
	"time"
)

// nfs_ftype4.
const (
	typeFile = 1
	typeDir  = 2
	typeLink = 5
	typePipe = 7

	typeReferral = 100 // none of them
)

// Node is a file, directory or symbolic link.
type Node struct {
	Mode    uint32
	Data    []byte // or the link's target
	Entries []Entry
	// Owner and Group are [Caller] if they are empty.
	Owner, Group string
	ACL          []ACE
	// Only SETATTR and the making of a node change these. A zero time is not reported.
	Accessed, Changed, Modified time.Time
	// Holes is what the file takes less than its size.
	Holes int

	kind      uint32
	handle    uint32
	committed []byte
	dirty     [][2]int // the ranges that a COMMIT saves
}

// Entry is a name in a directory. It may be any bytes, and may come twice.
type Entry struct {
	Name string
	Node *Node
}

// Named returns the entry for n.
func (n *Node) Named(name string) Entry { return Entry{name, n} }

// File returns a file with committed data.
func File(data string) *Node {
	return &Node{kind: typeFile, Mode: 0o644, Data: []byte(data), committed: []byte(data)}
}

// Dir returns a directory.
func Dir(entries ...Entry) *Node { return &Node{kind: typeDir, Mode: 0o755, Entries: entries} }

// Link returns a symbolic link.
func Link(target string) *Node {
	link := File(target)
	link.kind = typeLink
	return link
}

// Pipe returns a named pipe.
func Pipe() *Node { return &Node{kind: typePipe, Mode: 0o644} }

// Referral returns a directory that lies on another server.
func Referral() *Node { return &Node{kind: typeReferral} }

func (n *Node) index(name string) int {
	return slices.IndexFunc(n.Entries, func(e Entry) bool { return e.Name == name })
}

func (n *Node) child(name string) *Node {
	if i := n.index(name); i >= 0 {
		return n.Entries[i].Node
	}
	return nil
}

func (n *Node) unlink(name string) {
	if i := n.index(name); i >= 0 {
		n.Entries = slices.Delete(n.Entries, i, i+1)
	}
}

func grown(data []byte, size int) []byte {
	return append(data, make([]byte, max(size-len(data), 0))...)
}

// truncate commits the size, and no data.
func (n *Node) truncate(size int) {
	n.Data, n.committed = grown(n.Data, size)[:size], grown(n.committed, size)[:size]
}

func (n *Node) write(offset int, data []byte, stable bool) {
	end := offset + len(data)
	n.Data = grown(n.Data, end)
	if copy(n.Data[offset:], data); stable {
		n.save(offset, end)
	} else {
		n.dirty = append(n.dirty, [2]int{offset, end})
	}
}

func (n *Node) save(start, end int) {
	if end = min(end, len(n.Data)); start < end {
		n.committed = grown(n.committed, end)
		copy(n.committed[start:], n.Data[start:end])
	}
}

func (n *Node) commit() {
	for _, span := range n.dirty {
		n.save(span[0], span[1])
	}
	n.dirty = nil
}

// Committed returns what a crash would leave of a file.
func (s *Server) Committed(n *Node) (data []byte) {
	s.Locked(func() { data = slices.Clone(n.committed) })
	return data
}

// Files returns what a crash would leave: the committed data of each file and link,
// by path. A directory's path ends in a slash.
func (s *Server) Files() map[string]string {
	files := map[string]string{}
	var visit func(string, *Node)
	visit = func(prefix string, dir *Node) {
		for _, e := range dir.Entries {
			if e.Node.kind == typeDir {
				files[prefix+e.Name+"/"] = ""
				visit(prefix+e.Name+"/", e.Node)
			} else {
				files[prefix+e.Name] = string(e.Node.committed)
			}
		}
	}
	s.Locked(func() { visit("", s.Root) })
	return files
}

// Find returns the node at path, whose directory must exist, or nil.
func (s *Server) Find(path string) (node *Node) {
	s.Locked(func() {
		node = s.Root
		for name := range strings.SplitSeq(path, "/") {
			node = node.child(name)
		}
	})
	return node
}

// Mode returns the permissions of the file at path.
func (s *Server) Mode(path string) (mode uint32) {
	node := s.Find(path)
	s.Locked(func() { mode = node.Mode })
	return mode
}

func (s *Server) handleOf(n *Node) uint32 {
	if n.handle == 0 {
		s.nodes = append(s.nodes, n)
		n.handle = uint32(len(s.nodes))
	}
	return n.handle
}
