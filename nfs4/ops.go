package nfs4

import (
	"io/fs"
	"strings"
)

// maxLinkTarget is PATH_MAX of Linux.
const maxLinkTarget = 4096

// A READ has a tight bound on its results. That lets a small one come inline, with no
// buffer to register. And no READ then needs a Reply chunk beside its Write chunk,
// even within 1 KiB: Linux never sends that shape, and some servers mishandle it.
const (
	opResult = 8
	// readResults is the size of the results of SEQUENCE, PUTFH and READ, without the data.
	readResults          = 12 + opResult + 36 + opResult + opResult + 8
	maxLookupsBeforeRead = 16
)

// lookupResults is what the results of [compound.lookup] add to those of its PUTFH.
func lookupResults(p place) int {
	const handle, bitmap, values = 4 + maxHandle, 16, 4 + 64
	return opResult*(len(p.via)+2) + handle + bitmap + values
}

// place leads to a file: a handle and the names to look up from there.
type place struct {
	from handle
	via  []string
}

// child leads on to name, or nowhere further if that is empty.
func (p place) child(name string) place {
	if name != "" {
		p.via = append(p.via[:len(p.via):len(p.via)], name)
	}
	return p
}

func (c *compound) walk(p place) {
	c.op(opPutFH).String(string(p.from))
	for _, name := range p.via {
		c.op(opLookup).String(name)
	}
	c.footprint.start, c.footprint.passes = p.from, append(c.footprint.passes, p.via...)
}

func (c *compound) walkResult(p place) {
	c.result(opPutFH)
	for range p.via {
		c.result(opLookup)
	}
}

func (c *compound) getFHResult() handle {
	if !c.result(opGetFH) {
		return ""
	}
	h := c.Results.Opaque()
	if len(h) == 0 || len(h) > maxHandle {
		c.reject("a file handle has %d bytes", len(h))
	}
	return handle(h)
}

// mayRead asks for the right to read. READ itself also serves a file's owner whatever
// the mode, and whoever may execute it (RFC 8881, section 6.2.1.3.1).
func (c *compound) mayRead() { c.op(opAccess).Uint32(accessRead) }

const mayReadResults = opResult + 8

func (c *compound) mayReadResult() {
	if c.result(opAccess) {
		if known, allowed := c.Results.Uint32(), c.Results.Uint32(); known&^allowed&accessRead != 0 {
			c.err = StatusAccess
		}
	}
}

// read asks for len(buffer) bytes, which the server places there.
func (c *compound) read(state stateID, offset int64, buffer []byte) {
	e := c.op(opRead)
	e.FixedOpaque(state[:])
	e.Uint64(uint64(offset))
	e.Uint32(uint32(len(buffer)))
	c.buffers[0] = buffer
	c.Buffers, c.MaxResults, c.footprint.observes = c.buffers[:], readResults, true
}

func (c *compound) readResult() (n int, eof bool) {
	if !c.result(opRead) {
		return 0, false
	}
	eof, n = c.Results.Bool(), len(c.Results.Bulk())
	if n == 0 && !eof {
		c.reject("READ gave no data and no end of file")
	}
	return n, eof
}

func (c *compound) write(state stateID, offset int64, how uint32, data []byte) {
	e := c.op(opWrite)
	e.FixedOpaque(state[:])
	e.Uint64(uint64(offset))
	e.Uint32(how)
	e.Bulk(data)
	c.footprint.changesFile = true
}

// written is the result of a WRITE. The verifier changes whenever the server may
// have lost data that was not stable.
type written struct {
	n        int
	stable   bool
	verifier uint64
}

func (c *compound) writeResult(size int, how uint32) written {
	if !c.result(opWrite) {
		return written{}
	}
	n := c.Results.Uint32()
	if n == 0 || uint64(n) > uint64(size) {
		c.reject("WRITE took %d of %d bytes", n, size)
		return written{}
	}
	w := written{n: int(n), stable: c.Results.Uint32() == fileSync, verifier: c.Results.Uint64()}
	if how == fileSync && !w.stable {
		c.reject("WRITE did not commit the data as asked")
	}
	return w
}

func (c *compound) commit() {
	e := c.op(opCommit)
	e.Uint64(0) // from the start
	e.Uint32(0) // to the end
	c.footprint.endsFile = true
}

func (c *compound) commitResult() (verifier uint64) {
	if c.result(opCommit) {
		verifier = c.Results.Uint64()
	}
	return verifier
}

func (c *compound) readLink() {
	// The target is no bulk item: nfsd misplaces it in a Write chunk.
	c.op(opReadLink)
	c.MaxResults += maxLinkTarget
}

func (c *compound) readLinkResult() string {
	if !c.result(opReadLink) {
		return ""
	}
	target := c.Results.Text()
	if target == "" || len(target) > maxLinkTarget || strings.Contains(target, "\x00") {
		c.reject("a symbolic link's target is empty, too long or holds a zero byte")
	}
	return target
}

// create makes a directory or, with a target, a symbolic link.
func (c *compound) create(name string, mode fs.FileMode, target string) {
	e := c.op(opCreate)
	if target == "" {
		e.Uint32(typeDirectory)
	} else {
		e.Uint32(typeSymlink)
		e.String(target)
	}
	e.String(name)
	settable{mask: attrMode, mode: mode}.encode(e)
	c.footprint.changes = append(c.footprint.changes, name)
}

func (c *compound) setAttr(state stateID, attributes settable) {
	e := c.op(opSetAttr)
	e.FixedOpaque(state[:])
	attributes.encode(e)
	c.footprint.changesFile = true
}

func (c *compound) setAttrResult() {
	if c.result(opSetAttr) {
		c.Results.FixedOpaque(4 * c.Results.Count(4)) // the attributes that were set
	}
}

func (c *compound) remove(name string) {
	c.op(opRemove).String(name)
	c.footprint.changes = append(c.footprint.changes, name)
}

// rename moves a name of the saved directory to the current one.
func (c *compound) rename(from, to string) {
	e := c.op(opRename)
	e.String(from)
	e.String(to)
	c.footprint.changes = append(c.footprint.changes, from, to)
}

// link gives the saved file a name in the current directory.
func (c *compound) link(name string) {
	c.op(opLink).String(name)
	c.footprint.changes = append(c.footprint.changes, name)
}
