package nfstest

import (
	"bytes"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// nfs_ftype4.
const (
	typeFile = 1
	typeDir  = 2
	typeLink = 5
	typePipe = 7
)

// Attributes, as RFC 5662 numbers them.
const (
	attrType   = 1
	attrSize   = 4
	attrLease  = 10
	attrFileID = 20
	attrMode   = 33
)

// Node is a file, directory or symbolic link.
type Node struct {
	Mode    uint32
	Data    []byte // or the link's target
	Entries []Entry

	kind      uint32
	handle    uint32
	committed []byte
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

func (n *Node) resize(size int) {
	n.Data = append(n.Data, make([]byte, max(size-len(n.Data), 0))...)[:size]
}

func (n *Node) commit() { n.committed = bytes.Clone(n.Data) }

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

// Mode returns the permissions of the file at path.
func (s *Server) Mode(path string) (mode uint32) {
	s.Locked(func() {
		node := s.Root
		for name := range strings.SplitSeq(path, "/") {
			node = node.child(name)
		}
		mode = node.Mode
	})
	return mode
}

func (s *Server) handleOf(n *Node) uint32 {
	if n.handle == 0 {
		s.nodes = append(s.nodes, n)
		n.handle = uint32(len(s.nodes))
	}
	return n.handle
}

func readBitmap(d *oncrpc.Decoder) (bits uint64) {
	for i := range d.Count(4) {
		bits |= uint64(d.Uint32()) << (32 * i)
	}
	return bits
}

// writeAttributes writes those of the wanted attributes that the server has.
func (s *Server) writeAttributes(e *oncrpc.Encoder, n *Node, wanted uint64) {
	var (
		values oncrpc.Encoder
		given  uint64
	)
	give := func(attribute int, words ...uint32) {
		if wanted&(1<<attribute) != 0 {
			given |= 1 << attribute
			writeWords(&values, words...)
		}
	}
	give(attrType, n.kind)
	give(attrSize, 0, uint32(len(n.Data)))
	give(attrLease, s.Lease)
	give(attrFileID, 0, s.handleOf(n))
	give(attrMode, n.Mode)
	writeWords(e, 2, uint32(given), uint32(given>>32))
	e.Opaque(values.Bytes())
}

// readAttributes returns the size and mode of a fattr4, or -1 for each that is absent.
func readAttributes(d *oncrpc.Decoder) (size, mode int) {
	var values oncrpc.Decoder
	bits := readBitmap(d)
	values.Reset(d.Opaque())
	if size, mode = -1, -1; bits&(1<<attrSize) != 0 {
		size = int(values.Uint64())
	}
	if bits&(1<<attrMode) != 0 {
		mode = int(values.Uint32())
	}
	return size, mode
}

func writeWords(e *oncrpc.Encoder, words ...uint32) {
	for _, word := range words {
		e.Uint32(word)
	}
}
