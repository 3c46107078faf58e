package rpcrdma

import "github.com/verbena-rdma/verbena/oncrpc"

// NFS version 3 (RFC 1813), and the ACL protocol that shares its connection.
const (
	nfsProgram    = 100003
	nfsACLProgram = 100227
	nfs3Version   = 3

	nfs3SetAttr  = 2
	nfs3ReadLink = 5
	nfs3Read     = 6
	nfs3Write    = 7
	nfs3Create   = 8
	nfs3MakeDir  = 9
	nfs3SymLink  = 10
	nfs3MakeNode = 11
	nfs3Remove   = 12
	nfs3RmDir    = 13
	nfs3Rename   = 14
	nfs3Link     = 15
	nfs3SetACL   = 2

	nfs3OK            = 0
	nfs3AttributesLen = 84 // fattr3
	nfs3ClientTime    = 2  // SET_TO_CLIENT_TIME
)

// NFS3 is the [Binding] of NFS version 3 (RFC 8267, section 4). Its bulk items
// are the data of READ and WRITE, and the path of READLINK and SYMLINK. Every
// procedure that changes a file runs once. That includes WRITE, since a late
// second run could undo a later one.
func NFS3(call *oncrpc.Request) (p Procedure) {
	if call.Version != nfs3Version {
		return p
	}
	if call.Program != nfsProgram {
		return Procedure{Once: call.Program == nfsACLProgram && call.Procedure == nfs3SetACL}
	}
	switch call.Procedure {
	case nfs3Read:
		p.Result = seekReadData
	case nfs3ReadLink:
		p.Result = skipStatusAndAttributes
	case nfs3Write:
		p.Once, p.Argument = true, seekWriteData
	case nfs3SymLink:
		p.Once, p.Argument = true, seekSymLinkPath
	case nfs3SetAttr, nfs3Create, nfs3MakeDir, nfs3MakeNode, nfs3Remove, nfs3RmDir, nfs3Rename, nfs3Link:
		p.Once = true
	}
	if wrapsBody(&call.Credential) {
		p.Argument, p.Result = nil, nil
	}
	return p
}

// wrapsBody tells whether RPCSEC_GSS signs or encrypts the arguments and results,
// which then have no bulk items (RFC 8166, section 8.2.2.3).
func wrapsBody(credential *oncrpc.Auth) bool {
	const flavorGSS, serviceNone = 6, 1
	if credential.Flavor != flavorGSS {
		return false
	}
	var d oncrpc.Decoder
	d.Reset(credential.Body)
	d.FixedOpaque(3 * 4) // version, control procedure, sequence number
	return d.Uint32() != serviceNone
}

func skipStatusAndAttributes(results *oncrpc.Decoder) (ok bool) {
	if results.Uint32() != nfs3OK {
		return false
	}
	skipOptional(results, nfs3AttributesLen)
	return true
}

func skipOptional(d *oncrpc.Decoder, size int) {
	if d.Bool() {
		d.FixedOpaque(size)
	}
}

func seekReadData(results *oncrpc.Decoder) bool {
	ok := skipStatusAndAttributes(results)
	results.Uint32() // count
	results.Uint32() // eof
	return ok
}

func seekWriteData(args *oncrpc.Decoder) bool {
	args.Opaque() // file
	args.Uint64() // offset
	args.Uint32() // count
	args.Uint32() // stable
	return true
}

func seekSymLinkPath(args *oncrpc.Decoder) bool {
	args.Opaque()                               // directory
	args.Opaque()                               // name
	for _, size := range [...]int{4, 4, 4, 8} { // mode, uid, gid, size
		skipOptional(args, size)
	}
	for range 2 { // atime, mtime
		if args.Uint32() == nfs3ClientTime {
			args.Uint64()
		}
	}
	return true
}
