package nfs4

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/balance"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// Defaults and limits of a [Config].
const (
	DefaultDepth     = 8
	MaxDepth         = 128
	DefaultBlockSize = 1 << 20
	MinBlockSize     = 512
	MaxBlockSize     = 16 << 20
	// DefaultMaxUncommitted grows to twice Depth times BlockSize, if that is more.
	DefaultMaxUncommitted = 32 << 20
)

const (
	defaultTCPPort = 2049
	nobody         = 65534
)

// Config holds the settings of a [Client]. Nil or a zero field means the default.
type Config struct {
	// TCP picks TCP instead of RDMA. Neither ever stands in for the other.
	TCP bool
	// ReservedPort is [oncrpc.TCPConfig.ReservedPort]. RDMA needs none.
	ReservedPort bool
	// RDMA holds the settings of the RDMA connection, except for its Callbacks.
	RDMA rpcrdma.ClientConfig
	// Connections is how many the session uses, from 1 to 16, as Linux's nconnect. The
	// default is RDMA.Connections, or else 1.
	Connections int
	// NoReadAhead makes each [File.Read] ask the server.
	NoReadAhead bool
	// Credential says who makes the calls. By default that is this process's
	// effective user and group, and its first 16 other groups.
	Credential *oncrpc.SysCredential
	// Depth is how many calls one transfer keeps in flight.
	Depth int
	// BlockSize is the most data in one call. The server's limit may lower it.
	BlockSize int
	// MaxUncommitted is how many bytes the client keeps, for all its files, until the
	// server has committed them. It commits when half are in use. A write that finds no
	// room waits for the server's disk, as with O_SYNC.
	MaxUncommitted int
	// Timeout, if set, is how long the server may answer nothing at all before the
	// client gives up for good: all its calls then fail, and later ones too. A slow
	// call does not count while the server answers others. Without it a call
	// waits for a silent server until its context ends, and for one that cannot be
	// reached for a minute; later calls try again.
	Timeout time.Duration
	// OnGrace, if set, is called when a call begins to wait for the end of the
	// server's grace period, which is often 90 seconds. It must not block.
	OnGrace func()
}

func (c *Config) withDefaults() (Config, error) {
	config := *cmp.Or(c, &Config{})
	config.Depth, config.BlockSize = cmp.Or(config.Depth, DefaultDepth), cmp.Or(config.BlockSize, DefaultBlockSize)
	switch {
	case config.Depth < 1 || config.Depth > MaxDepth:
		return config, fmt.Errorf("the depth is %d, and must be from 1 to %d", config.Depth, MaxDepth)
	case config.BlockSize < MinBlockSize || config.BlockSize > MaxBlockSize:
		return config, fmt.Errorf("the block size is %d, and must be from %d bytes to %d MiB", config.BlockSize, MinBlockSize, MaxBlockSize>>20)
	case config.MaxUncommitted < 0:
		return config, fmt.Errorf("MaxUncommitted is %d, and cannot be negative", config.MaxUncommitted)
	case config.Timeout < 0:
		return config, fmt.Errorf("the timeout is %v, and cannot be negative", config.Timeout)
	}
	config.MaxUncommitted = cmp.Or(config.MaxUncommitted, max(DefaultMaxUncommitted, 2*config.Depth*config.BlockSize))
	config.Connections = cmp.Or(config.Connections, config.RDMA.Connections, 1)
	return config, balance.Check(config.Connections)
}

// ownCredential also returns how many of the groups do not fit.
func ownCredential() (credential *oncrpc.SysCredential, leftOut int) {
	// Neither the name nor the other groups are needed, so errors leave them out.
	name, _ := os.Hostname()
	groups, _ := os.Getgroups()
	credential = &oncrpc.SysCredential{Machine: name, UID: nobody, GID: nobody}
	if os.Geteuid() >= 0 { // Windows has no such numbers
		credential.UID, credential.GID = uint32(os.Geteuid()), uint32(os.Getegid())
	}
	for _, group := range groups {
		if uint32(group) != credential.GID {
			credential.Groups = append(credential.Groups, uint32(group))
		}
	}
	leftOut = max(len(credential.Groups)-oncrpc.MaxGroups, 0)
	credential.Groups = credential.Groups[:len(credential.Groups)-leftOut]
	return credential, leftOut
}
