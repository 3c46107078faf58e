package sim

import "github.com/verbena-rdma/verbena/internal/emulator/connectx"

// Syscall is a kind of system call.
type Syscall string

// The system calls that a test can fail.
const (
	// AnySyscall matches each of the others.
	AnySyscall Syscall = ""

	Open           Syscall = "open"
	Adopt          Syscall = "fcntl"
	MapAnonymous   Syscall = "mmap"
	MapFile        Syscall = "mmap of a device"
	Route          Syscall = "route look-up"
	Interfaces     Syscall = "list of interfaces"
	NetlinkDial    Syscall = "netlink socket"
	NetlinkRequest Syscall = "netlink request"

	GetContext    Syscall = "GET_CONTEXT"
	QueryDevice   Syscall = "QUERY_DEVICE"
	QueryPort     Syscall = "QUERY_PORT"
	QueryGID      Syscall = "QUERY_GID"
	AllocAsync    Syscall = "ASYNC_EVENT_ALLOC"
	CreateChannel Syscall = "CREATE_COMP_CHANNEL"
	AllocUAR      Syscall = "UAR_ALLOC"
	DestroyUAR    Syscall = "UAR_DESTROY"
	AllocPD       Syscall = "ALLOC_PD"
	DestroyPD     Syscall = "PD_DESTROY"
	RegisterMR    Syscall = "REG_MR"
	DestroyMR     Syscall = "MR_DESTROY"
	AllocMW       Syscall = "ALLOC_MW"
	DestroyMW     Syscall = "MW_DESTROY"
	CreateAH      Syscall = "CREATE_AH"
	DestroyAH     Syscall = "AH_DESTROY"
	CreateCQ      Syscall = "CQ_CREATE"
	ModifyCQ      Syscall = "MODIFY_CQ"
	DestroyCQ     Syscall = "CQ_DESTROY"
	CreateQP      Syscall = "QP_CREATE"
	ModifyQP      Syscall = "MODIFY_QP"
	QueryQP       Syscall = "QUERY_QP"
	DestroyQP     Syscall = "QP_DESTROY"
	Multicast     Syscall = "ATTACH_MCAST or DETACH_MCAST"
	CreateSRQ     Syscall = "SRQ_CREATE"
	ModifySRQ     Syscall = "MODIFY_SRQ"
	QuerySRQ      Syscall = "QUERY_SRQ"
	DestroySRQ    Syscall = "SRQ_DESTROY"

	CMCreateID     Syscall = "rdma_cm CREATE_ID"
	CMDestroyID    Syscall = "rdma_cm DESTROY_ID"
	CMBind         Syscall = "rdma_cm BIND"
	CMResolveAddr  Syscall = "rdma_cm RESOLVE_ADDR"
	CMResolveRoute Syscall = "rdma_cm RESOLVE_ROUTE"
	CMQuery        Syscall = "rdma_cm QUERY"
	CMConnect      Syscall = "rdma_cm CONNECT"
	CMListen       Syscall = "rdma_cm LISTEN"
	CMAccept       Syscall = "rdma_cm ACCEPT"
	CMReject       Syscall = "rdma_cm REJECT"
	CMDisconnect   Syscall = "rdma_cm DISCONNECT"
	CMInitQPAttr   Syscall = "rdma_cm INIT_QP_ATTR"
	CMGetEvent     Syscall = "rdma_cm GET_EVENT"
	CMSetOption    Syscall = "rdma_cm SET_OPTION"
	CMMigrateID    Syscall = "rdma_cm MIGRATE_ID"
)

// Destroys tells whether the call only frees something. Linux fails these
// only if they are misused, or if the firmware does.
func (s Syscall) Destroys() bool {
	switch s {
	case DestroyUAR, DestroyPD, DestroyMR, DestroyMW, DestroyAH, DestroyCQ, DestroyQP, DestroySRQ, CMDestroyID:
		return true
	}
	return false
}

// FailSyscall makes the nth call of a kind from now on, counted from 1, fail
// with err and have no effect.
func (k *Kernel) FailSyscall(call Syscall, n int, err error) *connectx.Injection {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.syscalls.Add(err, n-1, func(made Syscall) bool { return call == AnySyscall || made == call })
}

// OnSyscall shows hook every system call first, and fails those for which it
// returns an error. The hook runs with the Kernel locked, and must not call it.
// Nil removes it.
func (k *Kernel) OnSyscall(hook func(Syscall) error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.syscalls.Hook = hook
}
