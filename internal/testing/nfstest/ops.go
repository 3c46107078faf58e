package nfstest

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// entriesPerReply is small, so that a listing takes several calls.
const entriesPerReply = 7

var (
	anonymousState = [16]byte{}
	currentState   = [16]byte{3: 1}
	changeInfo     = make([]byte, 20)
)

func (c *compound) fileOp(r *result) (status uint32) {
	switch d, e := c.args, &r.body; r.op {
	case PutRootFH:
		c.current = c.Root
	case PutFH:
		var handle oncrpc.Decoder
		handle.Reset(d.Opaque())
		index := handle.Uint32() - 1
		if index >= uint32(len(c.nodes)) {
			return BadHandle
		}
		c.current = c.nodes[index]
	case GetFH:
		writeWords(e, 4, c.handleOf(c.current))
	case CheckAccess:
		rights := d.Uint32()
		writeWords(e, rights, rights)
	case SaveFH:
		c.saved = c.current
	case RestoreFH:
		c.current = c.saved
	case GetAttr:
		c.writeAttributes(e, c.current, readBitmap(d))
	case SetAttr:
		if status = c.checkState(); status == 0 {
			status = c.setAttributes(c.current, readAttributes(d))
		}
		e.Uint32(0)
	case Verify:
		if !readAttributes(d).match(c.current) {
			return NotSame
		}
	case ReadLink:
		if c.current.kind != typeLink {
			return WrongType
		}
		e.Opaque(c.current.Data)
	case Commit:
		d.FixedOpaque(12)
		c.current.commit()
		e.Uint64(c.verifier)
	case Close, DelegReturn:
		return c.release(r)
	case Read, Write:
		if status = cmp.Or(c.current.wantFile(), c.checkState()); status == 0 {
			c.move(r)
		}
	default:
		if status = c.current.wantDir(); status == 0 {
			return c.dirOp(r)
		}
	}
	return status
}

func (n *Node) wantFile() uint32 {
	return map[uint32]uint32{typeDir: IsDir, typeLink: Symlink, typePipe: WrongType}[n.kind]
}

func (n *Node) wantDir() uint32 {
	return map[uint32]uint32{typeFile: NotDir, typeLink: Symlink, typePipe: NotDir}[n.kind]
}

func (c *compound) checkState() (status uint32) {
	if id := c.readID(); id != currentState {
		c.state = id
	}
	if c.state != anonymousState && !c.states[c.state] {
		return BadStateID
	}
	return 0
}

func (c *compound) release(r *result) (status uint32) {
	if r.op == Close {
		c.args.Uint32()
	}
	if status = c.checkState(); status == 0 && r.op == Close {
		r.body.FixedOpaque(anonymousState[:])
	}
	delete(c.states, c.state)
	return status
}

func (c *compound) move(r *result) {
	file, offset, limit := c.current, int(c.args.Uint64()), cmp.Or(c.MaxIO, 1<<30)
	if r.op == Read {
		rest := file.Data[min(offset, len(file.Data)):]
		r.bulk = append([]byte{}, rest[:min(int(c.args.Uint32()), limit, len(rest))]...)
		r.body.Bool(len(r.bulk) == len(rest))
		return
	}
	stable, data := c.args.Uint32(), c.args.Bulk()
	data = data[:min(len(data), limit)]
	file.write(offset, data, stable != 0)
	writeWords(&r.body, uint32(len(data)), stable)
	r.body.Uint64(c.verifier)
}

func (c *compound) dirOp(r *result) (status uint32) {
	switch d, e, dir := c.args, &r.body, c.current; r.op {
	case Lookup:
		if c.current = dir.child(d.Text()); c.current == nil {
			return NoEnt
		} else if c.current.kind == typeReferral {
			return Moved
		}
	case Open:
		return c.open(e)
	case ReadDir:
		c.list(e)
	case Create:
		node := Dir()
		if d.Uint32() == typeLink {
			node = Link(d.Text())
		}
		name := d.Text()
		if dir.child(name) != nil {
			return Exist
		}
		node.Mode, node.Changed = readAttributes(d).mode, time.Now()
		dir.Entries = append(dir.Entries, node.Named(name))
		e.FixedOpaque(changeInfo)
		e.Uint32(0)
	case HardLink:
		name := d.Text()
		if dir.child(name) != nil {
			return Exist
		}
		dir.Entries = append(dir.Entries, c.saved.Named(name))
		e.FixedOpaque(changeInfo)
	case Remove:
		name := d.Text()
		if node := dir.child(name); node == nil {
			return NoEnt
		} else if len(node.Entries) > 0 {
			return NotEmpty
		}
		dir.unlink(name)
		e.FixedOpaque(changeInfo)
	case Rename:
		from, to := d.Text(), d.Text()
		node, old := c.saved.child(from), dir.child(to)
		if node == nil {
			return NoEnt
		} else if old != nil && old.kind == typeDir {
			return Exist
		}
		c.saved.unlink(from)
		dir.unlink(to)
		dir.Entries = append(dir.Entries, node.Named(to))
		e.FixedOpaque(changeInfo)
		e.FixedOpaque(changeInfo)
	default:
		return NotSupp
	}
	return 0
}

func (c *compound) open(e *oncrpc.Encoder) (status uint32) {
	d, initial := c.args, new(attributes)
	d.FixedOpaque(12)
	owner := fmt.Sprint(d.Uint64(), " ", d.Text())
	create, guarded := d.Bool(), false
	if create {
		guarded = d.Bool()
		initial = readAttributes(d)
	}
	d.Uint32()
	name := d.Text()
	file := c.current.child(name)
	switch {
	case file == nil && !create:
		return NoEnt
	case file == nil:
		file = File("")
		file.ACL = c.current.ACL // inherited
		c.current.Entries = append(c.current.Entries, file.Named(name))
	case guarded:
		return Exist
	case file.kind != typeFile:
		return file.wantFile()
	default:
		initial.bits &= 1 << attrSize
	}
	c.setAttributes(file, initial)
	c.current, c.state = file, stateOf(owner)
	c.states[c.state] = true
	e.FixedOpaque(c.state[:])
	e.FixedOpaque(changeInfo)
	writeWords(e, 0, 0) // flags, and the attributes set
	if e.Bool(c.Delegate); c.Delegate {
		delegation := stateOf("delegation of " + owner)
		c.states[delegation] = true
		e.FixedOpaque(delegation[:])
		writeWords(e, 0, 0, 0, 0, 0) // not recalled, and an empty ACE
	}
	return 0
}

// stateOf gives an owner that opens a file again the state that it has.
func stateOf(owner string) [16]byte {
	sum := sha256.Sum256([]byte(owner))
	return [16]byte(sum[:])
}

func (c *compound) list(e *oncrpc.Encoder) {
	next, entries := int(c.args.Uint64()), c.current.Entries
	c.args.FixedOpaque(16)
	wanted := readBitmap(c.args)
	e.Uint64(0)
	for end := min(next+entriesPerReply, len(entries)); next < end; next++ {
		e.Bool(true)
		e.Uint64(uint64(next + 1))
		e.String(entries[next].Name)
		c.writeAttributes(e, entries[next].Node, wanted)
	}
	e.Bool(false)
	e.Bool(next >= len(entries))
}
