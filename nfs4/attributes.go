package nfs4

import (
	"io/fs"
	"math"
	"time"

	"github.com/verbena-rdma/verbena/internal/filemode"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// attrMask is a bitmap4 of the first 64 attributes.
type attrMask uint64

const (
	attrType        attrMask = 1 << 1
	attrChange      attrMask = 1 << 3
	attrSize        attrMask = 1 << 4
	attrFSID        attrMask = 1 << 8
	attrLeaseTime   attrMask = 1 << 10
	attrError       attrMask = 1 << 11
	attrACL         attrMask = 1 << 12
	attrFileID      attrMask = 1 << 20
	attrMaxRead     attrMask = 1 << 30
	attrMaxWrite    attrMask = 1 << 31
	attrMode        attrMask = 1 << 33
	attrLinks       attrMask = 1 << 35
	attrOwner       attrMask = 1 << 36
	attrGroup       attrMask = 1 << 37
	attrUsed        attrMask = 1 << 45
	attrAccessed    attrMask = 1 << 47
	attrSetAccessed attrMask = 1 << 48
	attrChanged     attrMask = 1 << 52
	attrModified    attrMask = 1 << 53
	attrSetModified attrMask = 1 << 54

	// lookupMask has a fixed size, so it can go beside a READ.
	lookupMask = attrType | attrChange | attrSize | attrFSID | attrFileID | attrMode | attrLinks | attrModified
	statMask   = lookupMask | attrOwner | attrGroup | attrUsed | attrAccessed | attrChanged
)

// nfs_ftype4.
const (
	typeRegular = 1 + iota
	typeDirectory
	typeBlock
	typeCharacter
	typeSymlink
	typeSocket
	typeFIFO
)

var fileTypes = map[uint32]fs.FileMode{
	typeRegular: 0, typeDirectory: fs.ModeDir, typeBlock: fs.ModeDevice, typeCharacter: fs.ModeDevice | fs.ModeCharDevice,
	typeSymlink: fs.ModeSymlink, typeSocket: fs.ModeSocket, typeFIFO: fs.ModeNamedPipe,
}

// Inode is what [fs.FileInfo.Sys] returns for a file of this package. Two names
// on one server lead to the same file if their FileSystem and Number are equal.
type Inode struct {
	FileSystem [2]uint64
	Number     uint64
	// Links counts the file's names.
	Links uint32
	// Owner and Group are as the server names them: numbers, or NAME@DOMAIN.
	Owner, Group string
	// Used is the bytes that the file takes on disk, or -1 if the server does not tell.
	Used int64
	// Changed is the time of the last change to the data or the attributes.
	Accessed, Changed time.Time
}

// attributes is a decoded fattr4. With a name it is a file's [fs.FileInfo] and
// [fs.DirEntry].
type attributes struct {
	name     string
	mode     fs.FileMode
	size     int64
	modified time.Time
	change   uint64
	inode    Inode
	status   Status // why a directory's entry has no attributes
}

func (a *attributes) Name() string       { return a.name }
func (a *attributes) Size() int64        { return a.size }
func (a *attributes) Mode() fs.FileMode  { return a.mode }
func (a *attributes) Type() fs.FileMode  { return a.mode.Type() }
func (a *attributes) ModTime() time.Time { return a.modified }
func (a *attributes) IsDir() bool        { return a.mode.IsDir() }
func (a *attributes) Sys() any           { return a.inode }
func (a *attributes) String() string     { return fs.FormatFileInfo(a) }

func (a *attributes) Info() (fs.FileInfo, error) {
	if a.status != 0 {
		return nil, &fs.PathError{Op: "stat", Path: a.name, Err: a.status}
	}
	return a, nil
}

// sameContent tells whether a file's data is as it was before. The change attribute
// sees writes that the clock is too coarse for, but also counts the loss of a name.
func (a *attributes) sameContent(before *attributes) bool {
	return a.size == before.size && a.modified.Equal(before.modified) && (a.change == before.change || a.inode.Links != before.inode.Links)
}

func (m attrMask) encode(e *oncrpc.Encoder) {
	e.Uint32(2)
	e.Uint32(uint32(m))
	e.Uint32(uint32(m >> 32))
}

func (c *compound) getAttr(mask attrMask) {
	mask.encode(c.op(opGetAttr))
	c.footprint.observes = true
}

// values reads a fattr4: which attributes it has, and a decoder of their values.
// An attribute that was not asked for has an unknown size, so it is an error.
func (c *compound) values(asked attrMask) (mask attrMask, values oncrpc.Decoder) {
	for i := range c.Results.Count(4) {
		word := attrMask(c.Results.Uint32())
		if mask |= word << (32 * min(i, 2)); i >= 2 && word != 0 || mask&^asked != 0 {
			c.reject("it has attributes that were not asked for")
		}
	}
	values.Reset(c.Results.Opaque())
	return mask, values
}

func (c *compound) endValues(d *oncrpc.Decoder) {
	if d.Err() != nil || len(d.Rest()) > 0 {
		c.reject("the attributes do not match their bitmap")
	}
}

func (c *compound) statResult() attributes {
	if !c.result(opGetAttr) {
		return attributes{}
	}
	return c.attributes(statMask)
}

func (c *compound) attributes(asked attrMask) attributes {
	mask, d := c.values(asked)
	a := attributes{mode: fs.ModeIrregular, inode: Inode{Used: -1}}
	if mask&attrType != 0 {
		a.mode = decodeType(d.Uint32())
	}
	if mask&attrChange != 0 {
		a.change = d.Uint64()
	}
	if mask&attrSize != 0 {
		a.size = int64(min(d.Uint64(), math.MaxInt64))
	}
	if mask&attrFSID != 0 {
		a.inode.FileSystem = [2]uint64{d.Uint64(), d.Uint64()}
	}
	if mask&attrError != 0 {
		a.status = Status(d.Uint32())
	}
	if mask&attrFileID != 0 {
		a.inode.Number = d.Uint64()
	}
	if mask&attrMode != 0 {
		a.mode |= filemode.FromBits(d.Uint32())
	} else { // a server need not have modes; assume the private ones
		a.mode |= 0o700
	}
	if mask&attrLinks != 0 {
		a.inode.Links = d.Uint32()
	}
	if mask&attrOwner != 0 {
		a.inode.Owner = d.Text()
	}
	if mask&attrGroup != 0 {
		a.inode.Group = d.Text()
	}
	if mask&attrUsed != 0 {
		a.inode.Used = int64(min(d.Uint64(), math.MaxInt64))
	}
	if mask&attrAccessed != 0 {
		a.inode.Accessed = decodeTime(&d)
	}
	if mask&attrChanged != 0 {
		a.inode.Changed = decodeTime(&d)
	}
	if mask&attrModified != 0 {
		a.modified = decodeTime(&d)
	}
	c.endValues(&d)
	return a
}

func decodeTime(d *oncrpc.Decoder) time.Time { return time.Unix(int64(d.Uint64()), int64(d.Uint32())) }

func decodeType(wire uint32) fs.FileMode {
	if mode, ok := fileTypes[wire]; ok {
		return mode
	}
	return fs.ModeIrregular
}
